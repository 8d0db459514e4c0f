// A check that fails prints its line.
#pragma once
#include <initializer_list>

#define EXPECT(...) \
  if (!(__VA_ARGS__)) printf("line %d: %s\n", __LINE__, #__VA_ARGS__)

template <class T>
__mlu_func__ bool is(const T* got, std::initializer_list<double> wanted, double slack = 0) {
  for (double value : wanted) {
    double x = *got++;
    if (!(x == value || fabs(x - value) <= slack || (x != x && value != value))) return false;
  }
  return true;
}
