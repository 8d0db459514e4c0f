// What the host asks of the device, in order: launches, waits and allocations. journal.py reads it.
#pragma once
#include "state.h"

namespace oksim {

// `fields` is the rest of the JSON object, with a comma before each field.
inline void note(const char* event, const std::string& fields = "") {
  static const char* const path = getenv("OPKILN_SIM_JOURNAL");
  static int room = 100'000;  // entries
  FILE* file = path && room > 0 ? fopen(path, "a") : nullptr;
  if (!file) return;
  --room;
  const std::string frames = report.frames(0);
  fprintf(file, "{\"event\": \"%s\", \"frames\": [%s]%s}\n", event, frames.c_str(), fields.c_str());
  fclose(file);
}

inline void note_launch(const char* name, dim3 grid, dim3 block, size_t shared_bytes) {
  note("launch", format(R"(, "kernel": %s, "blocks": %llu, "threads": %u, "shared_bytes": %zu)",
                        quoted(name).c_str(), u64(grid.x) * grid.y * grid.z,
                        block.x * block.y * block.z, shared_bytes));
}

}  // namespace oksim
