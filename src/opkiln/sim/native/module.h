// A loaded program or library, and its symbols. They tell where each variable lies and how large
// it is, with no help from the source.
#pragma once
#include <cxxabi.h>
#include <link.h>

#include <algorithm>

#include "basics.h"

namespace oksim {

struct Symbol {
  std::string mangled;
  uintptr_t offset;
  size_t size;

  // The compiler's own note that a variable has been constructed.
  bool is_guard() const { return mangled.rfind("_ZGV", 0) == 0 || is_called("__tls_guard"); }

  // Linking may have put a dot and more behind the name.
  std::string stem() const { return mangled.substr(0, mangled.find('.')); }
  bool is_called(const char* plain) const {
    return mangled.compare(0, mangled.find('.'), plain) == 0;
  }

  // As the source spells it, without scopes.
  std::string name() const {
    bool is_mangled = mangled.rfind("_Z", 0) == 0;
    char* full =
        is_mangled ? abi::__cxa_demangle(stem().c_str(), nullptr, nullptr, nullptr) : nullptr;
    std::string text = full ? full : stem();
    free(full);
    return text.substr(text.rfind(':') + 1);
  }
};

struct Module {
  std::string path;
  uintptr_t bias = 0, start = -1, end = 0;  // a symbol's address is bias + offset
  std::vector<Symbol> functions, variables, thread_locals;

  bool holds(uintptr_t address) const { return address >= start && address < end; }

  const Symbol* function_at(uintptr_t address) const {
    for (const Symbol& symbol : functions)
      if (address - bias - symbol.offset < symbol.size) return &symbol;
    return nullptr;
  }

  // The module that `address` lies in, without its symbols.
  static Module around(const void* address) {
    struct Search {
      uintptr_t address;
      Module found;
    } search{uintptr_t(address), {}};
    dl_iterate_phdr(
        [](dl_phdr_info* info, size_t, void* data) {
          Search& search = *static_cast<Search*>(data);
          Module module;
          module.path = *info->dlpi_name ? info->dlpi_name : "/proc/self/exe";
          module.bias = info->dlpi_addr;
          for (auto* part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; ++part) {
            if (part->p_type != PT_LOAD) continue;
            module.start = std::min<uintptr_t>(module.start, module.bias + part->p_vaddr);
            module.end =
                std::max<uintptr_t>(module.end, module.bias + part->p_vaddr + part->p_memsz);
          }
          if (module.holds(search.address)) search.found = module;
          return int(module.holds(search.address));
        },
        &search);
    return search.found;
  }

  // Call it while the module loads: its file may be deleted afterwards.
  void read_symbols() {
    std::string image;
    if (FILE* file = fopen(path.c_str(), "rb")) {
      char piece[1 << 14];
      while (size_t got = fread(piece, 1, sizeof piece, file)) image.append(piece, got);
      fclose(file);
    }
    if (image.empty()) return;
    auto* header = reinterpret_cast<const Elf64_Ehdr*>(image.data());
    auto* sections = reinterpret_cast<const Elf64_Shdr*>(image.data() + header->e_shoff);
    for (auto* table = sections; table < sections + header->e_shnum; ++table) {
      if (table->sh_type != SHT_SYMTAB) continue;
      auto* entries = reinterpret_cast<const Elf64_Sym*>(image.data() + table->sh_offset);
      const char* names = image.data() + sections[table->sh_link].sh_offset;
      for (auto* entry = entries; entry < entries + table->sh_size / sizeof *entry; ++entry) {
        Symbol symbol{names + entry->st_name, entry->st_value, entry->st_size};
        if (!symbol.size || !entry->st_shndx || entry->st_shndx >= header->e_shnum) continue;
        bool writable = sections[entry->st_shndx].sh_flags & SHF_WRITE;
        int type = ELF64_ST_TYPE(entry->st_info);
        if (type == STT_FUNC) functions.push_back(symbol);
        if (type == STT_TLS) thread_locals.push_back(symbol);
        if (type == STT_OBJECT && writable && !symbol.is_guard()) variables.push_back(symbol);
      }
    }
  }
};

}  // namespace oksim
