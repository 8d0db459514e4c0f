// A kernel that is never launched. The runtime asks the driver how large a cluster of it would fit.
#pragma once

namespace ok {

__global__ void __launch_bounds__(1024) probe() {}

}  // namespace ok
