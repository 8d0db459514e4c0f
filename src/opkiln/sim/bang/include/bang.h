// What cncc puts before every file.
#pragma once
#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "cnrt.h"
#include "opkiln_sim/atomics.h"
#include "opkiln_sim/conversions.h"
#include "opkiln_sim/copies.h"
#include "opkiln_sim/elementwise.h"
#include "opkiln_sim/fused.h"
#include "opkiln_sim/kernel.h"
#include "opkiln_sim/math_library.h"
#include "opkiln_sim/older_names.h"
#include "opkiln_sim/registers.h"
#include "opkiln_sim/synchronization.h"
#include "opkiln_sim/whole_vectors.h"
