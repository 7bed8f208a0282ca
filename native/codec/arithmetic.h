#pragma once

#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "base/bytes.h"

// Arithmetic on elements of any dtype, on the calling thread. A complex element counts as two
// numbers. Each function throws kInvalidArgument if the lengths of its operands disagree.
namespace tensorkeep {

// An Operand is some elements, which need no alignment, and the name of their dtype.
struct Operand {
  std::string dtype;
  Bytes bytes;
};

// Statistics describe some numbers. The first four are of the finite ones.
struct Statistics {
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  double sum = 0;
  size_t finite = 0;
  size_t nans = 0;
  size_t infinities = 0;
};
Statistics StatisticsOf(const Operand& operand);

// A Distance is the largest absolute difference, and how many exceed atol + rtol * |b|. Numbers are
// compared as doubles. NaN equals NaN, and is infinitely far from all else.
struct Distance {
  double largest = 0;
  size_t differing = 0;
};
Distance DistanceOf(const Operand& a, const Operand& b, double atol, double rtol);

// Adds up in doubles, and rounds once to the dtype of the first term. Throws as a Cast does.
void WeightedSum(std::span<const Operand> terms, std::span<const double> weights, MutableBytes sum);

// Multiplies row-major matrices of [rows, inner] and [inner, columns], in float32 or float64.
struct ProductShape {
  size_t rows;
  size_t inner;
  size_t columns;
};
void MultiplyMatrices(const Operand& left, const Operand& right, ProductShape shape,
                      std::string_view dtype, MutableBytes product);

}  // namespace tensorkeep
