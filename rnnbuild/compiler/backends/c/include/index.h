/* Arithmetic on row indices. */
#pragma once
#include "platform.h"

SPECIALIZED_KERNEL int select_max_index(int a, int b) { return a > b ? a : b; }

SPECIALIZED_KERNEL int select_min_index(int a, int b) { return a < b ? a : b; }
