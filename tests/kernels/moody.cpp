// Doubles x. By its mood it is right, wrong, does not compile, crashes or hangs.
namespace ok {

template <int kMood>
void moody(float* y, const float* x, long long n) {
  static_assert(kMood != 2, "this mood does not compile");
  if (kMood == 3) __builtin_trap();
  for (volatile bool hangs = kMood == 4; hangs;) {
  }
  for (long long i = 0; i < n - (kMood == 1); ++i) y[i] = 2 * x[i];
}

}  // namespace ok
