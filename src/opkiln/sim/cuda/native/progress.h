// How far a program has come. It lies in a mapped file, which progress.py reads as the run goes on.
#pragma once
#include <fcntl.h>
#include <unistd.h>

#include "basics.h"

namespace oksim {

class Progress {
 public:
  void count_launch() {
    if (page_) ++page_->launches;
  }

  void show(const char* kernel, u64 dealt, u64 total) {
    if (!page_) return;
    page_->dealt = dealt, page_->total = total;
    if (kernel != shown_) strncpy(page_->kernel, shown_ = kernel, sizeof page_->kernel);
  }

 private:
  struct Page {
    u64 launches, dealt, total;
    char kernel[104];
  };
  Page* const page_ = map_file(getenv("OPKILN_SIM_PROGRESS"));
  const char* shown_ = nullptr;

  static Page* map_file(const char* path) {
    int file = path ? open(path, O_RDWR) : -1;
    if (file < 0) return nullptr;
    void* page = mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return page == MAP_FAILED ? nullptr : static_cast<Page*>(page);
  }
};

inline Progress progress;

}  // namespace oksim
