// On the CPU, a target that is out of range is an error, which is raised before anything is
// written.
#include "indexing.h"
#include "refusal.h"

namespace ok {

template <class Space>
int check_targets(const i64* targets, Space space, i64 start, i64 classes, i64 ignore_index,
                  Array<char, 32> op) {
  for (i64 position = 0; position < space.count; ++position) {
    i64 target = targets[start + space.offsets(position)[0]];
    if (target != ignore_index && (target < 0 || target >= classes)) {
      return refuse(
          "%s: target %lld is out of range for %lld classes, and is not ignore_index (%lld)", op.at,
          target, classes, ignore_index);
    }
  }
  return 0;
}

}  // namespace ok
