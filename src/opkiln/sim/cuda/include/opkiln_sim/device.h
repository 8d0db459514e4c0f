// All that device code can use with no #include.
#pragma once
#include <stdio.h>
#include <string.h>

#include "arithmetic.h"
#include "atomics.h"
#include "kernel.h"
#include "synchronization.h"
#include "vectors.h"
