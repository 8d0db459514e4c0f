// All that device code can use with no #include.
#pragma once
#include <crt/host_defines.h>
#include <stdio.h>
#include <string.h>

#include <vector_functions.h>

#include "addresses.h"
#include "arithmetic.h"
#include "atomics.h"
#include "caches.h"
#include "kernel.h"
#include "synchronization.h"
