// A mnemonic, taken apart into its types and its other words. Each is parsed once.
#pragma once
#include <string_view>

#include "../state.h"
#include "opkiln_sim/ptx.h"

namespace oksim::ptx {

// A word is known by its hash, so that a switch can choose among words.
using Word = u32;
constexpr Word hash_of(std::string_view text) {
  Word hash = 2166136261;
  for (char c : text) hash = (hash ^ u8(c)) * 16777619;
  return hash;
}
template <class Char, Char... kText>
OKSIM_INLINE constexpr Word operator""_w() {
  constexpr char text[] = {kText...};
  constexpr Word hash = hash_of({text, sizeof text});
  return hash;
}

constexpr u64 low_bits(int count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

struct Type {
  enum Kind : u8 { kNone, kUnsigned, kSigned, kFloat } kind = kNone;
  u8 bits = 0;  // of one element
  u8 lanes = 1;
  u8 exponent_bits = 0, fraction_bits = 0;

  bool is_float() const { return kind == kFloat; }
  size_t bytes() const { return bits * lanes / 8; }
  u64 lane(u64 packed, int i) const { return packed >> i * bits & low_bits(bits); }
  // The element's bits as a register holds them: a signed number keeps its sign.
  u64 extended(u64 value) const {
    return kind == kSigned ? (long long)(value << (64 - bits)) >> (64 - bits)
                           : value & low_bits(bits);
  }
  __int128 number(u64 value) const {
    return kind == kSigned ? __int128((long long)extended(value)) : __int128(extended(value));
  }
  __int128 most() const { return low_bits(bits - (kind == kSigned)); }
  __int128 least() const { return kind == kSigned ? -most() - 1 : 0; }
};

inline Type type_named(std::string_view word) {
  const u8 lanes = word.size() > 2 && word.substr(word.size() - 2) == "x2" ? 2 : 1;
  if (lanes == 2) word.remove_suffix(2);
  switch (hash_of(word)) {
    case "pred"_w:
      return {Type::kUnsigned, 1};
    case "f16"_w:
      return {Type::kFloat, 16, lanes, 5, 10};
    case "bf16"_w:
      return {Type::kFloat, 16, lanes, 8, 7};
    case "tf32"_w:
      return {Type::kFloat, 32, 1, 8, 10};
    case "f32"_w:
      return {Type::kFloat, 32, 1, 8, 23};
    case "f64"_w:
      return {Type::kFloat, 64, 1, 11, 52};
    case "e4m3"_w:
      return {Type::kFloat, 8, lanes, 4, 3};
    case "e5m2"_w:
      return {Type::kFloat, 8, lanes, 5, 2};
  }
  if (word.size() < 2 || !strchr("bus", word[0]) ||
      word.find_first_not_of("0123456789", 1) != word.npos)
    return {};
  return {word[0] == 's' ? Type::kSigned : Type::kUnsigned, u8(atoi(&word[1])), lanes};
}

struct Form {
  Mnemonic text;
  std::vector<Word> words;  // the opcode first, and without the types
  u64 filter = 0;           // a bit for each word, which rules most others out at once
  Type types[4];
  Rounding rounding = Rounding::kNearest;
  bool flushes = false, clamps = false, relu = false;  // ftz, sat and relu
  bool to_whole = false;                               // rni and its kin
  int m = 0, n = 0, k = 0;                             // of a matrix instruction

  explicit Form(Mnemonic mnemonic) : text(mnemonic) {
    Type* next_type = types;
    for (std::string_view rest = mnemonic; !rest.empty();) {
      std::string_view word = rest.substr(0, rest.find('.'));
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
      if (Type type = type_named(word); type.kind && next_type < std::end(types)) {
        *next_type++ = type;
      } else {
        words.push_back(hash_of(word));
        filter |= 1ull << words.back() % 64;
        sscanf(word.data(), "m%dn%dk%d", &m, &n, &k);
      }
    }
    if (has("rz"_w) || has("rzi"_w)) rounding = Rounding::kTowardZero;
    if (has("rp"_w) || has("rpi"_w)) rounding = Rounding::kUp;
    if (has("rm"_w) || has("rmi"_w)) rounding = Rounding::kDown;
    to_whole = which({"rni"_w, "rzi"_w, "rmi"_w, "rpi"_w});
    flushes = has("ftz"_w), clamps = has("sat"_w), relu = has("relu"_w);
  }

  Word opcode() const { return words[0]; }
  const Type& type() const { return types[0]; }
  OKSIM_INLINE bool has(Word word) const { return filter >> word % 64 & 1 && search(word); }
  bool search(Word word) const { return std::count(words.begin(), words.end(), word); }
  // The one of these words that the mnemonic has, or 0.
  Word which(std::initializer_list<Word> choices) const {
    for (Word word : choices)
      if (has(word)) return word;
    return 0;
  }
  bool is_shared() const { return which({"shared"_w, "shared::cta"_w, "shared::cluster"_w}); }
};

inline std::atomic<const Form*> recent_forms[1021];

__attribute__((noinline)) inline const Form* parse_once(Mnemonic mnemonic) {
  static std::mutex mutex;
  static auto& forms = *new std::map<Mnemonic, Form>;
  std::lock_guard lock(mutex);
  return &forms.try_emplace(mnemonic, mnemonic).first->second;
}

// A mnemonic is a string literal, so its address stands for it.
inline const Form& form_of(Mnemonic mnemonic) {
  auto& recent = recent_forms[uintptr_t(mnemonic) % std::size(recent_forms)];
  const Form* form = recent.load(std::memory_order_acquire);
  if (!form || form->text != mnemonic) recent = form = parse_once(mnemonic);
  return *form;
}

}  // namespace oksim::ptx
