#include "codec/arithmetic.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "codec/cast.h"
#include "codec/vectorised.h"

namespace tensorkeep {
namespace {

// A few blocks of doubles stay in the first-level cache, and each holds whole blocks of GGUF's.
constexpr size_t kBlockNumbers = 512;
constexpr double kEndless = std::numeric_limits<double>::infinity();

void CheckLengths(bool agree) {
  if (!agree) throw Error(Code::kInvalidArgument, "the operands differ in length");
}

// A Doubles reads an operand as doubles, a block at a time.
class Doubles {
 public:
  explicit Doubles(const Operand& operand)
      : cast_(operand.dtype, operand.dtype.starts_with("complex") ? "complex128" : "float64"),
        numbers_per_item_(cast_.to_size() / sizeof(double)),
        bytes_(operand.bytes) {}

  size_t size() const { return bytes_.size() / cast_.from_size() * numbers_per_item_; }

  // The block that begins with number `first`, valid until the next call.
  std::span<double> BlockAt(size_t first) {
    const size_t count = std::min(kBlockNumbers, size() - first);
    cast_.Run(&bytes_[first / numbers_per_item_ * cast_.from_size()],
              reinterpret_cast<uint8_t*>(block_.data()), count / numbers_per_item_);
    return {block_.data(), count};
  }

 private:
  alignas(64) std::array<double, kBlockNumbers> block_;
  Cast cast_;
  size_t numbers_per_item_;
  Bytes bytes_;
};

// Compilers vectorise the minima and maxima of integers, and not those of doubles. So these loops
// work on the bits, which are in the order of the magnitudes.
constexpr int64_t kMagnitudeBits = std::numeric_limits<int64_t>::max();
constexpr int64_t kEndlessBits = std::bit_cast<int64_t>(kEndless);

int64_t MagnitudeOf(double number) { return std::bit_cast<int64_t>(number) & kMagnitudeBits; }

// Puts the bits of negative numbers in order too. It is its own inverse.
int64_t InOrder(int64_t bits) { return bits ^ ((bits >> 63) & kMagnitudeBits); }

// Overwrites the numbers.
void AddToStatistics(double* numbers, size_t count, Statistics* total) {
  int64_t min = InOrder(std::bit_cast<int64_t>(total->min));
  int64_t max = InOrder(std::bit_cast<int64_t>(total->max));
  size_t finite = 0;
  size_t nans = 0;
  for (size_t i = 0; i < count; ++i) {
    const int64_t magnitude = MagnitudeOf(numbers[i]);
    const int64_t if_finite = -int64_t{magnitude < kEndlessBits};
    const int64_t bits = std::bit_cast<int64_t>(numbers[i]) & if_finite;
    min = std::min(min, InOrder(bits) | (~if_finite & kMagnitudeBits));
    max = std::max(max, InOrder(bits) | (~if_finite & ~kMagnitudeBits));
    finite -= if_finite;
    nans += magnitude > kEndlessBits;
    numbers[i] = std::bit_cast<double>(bits);
  }
  // Adding one half to the other needs no reordering by the compiler.
  for (size_t rest = count; rest > 1; rest -= rest / 2) {
    const double* const upper = numbers + (rest - rest / 2);
    for (size_t i = 0; i < rest / 2; ++i) numbers[i] += upper[i];
  }
  total->min = std::bit_cast<double>(InOrder(min));
  total->max = std::bit_cast<double>(InOrder(max));
  total->sum += numbers[0];
  total->finite += finite;
  total->nans += nans;
  total->infinities += count - finite - nans;
}

void AddToDistance(const double* a, const double* b, size_t count, double atol, double rtol,
                   Distance* total) {
  int64_t largest = MagnitudeOf(total->largest);
  size_t differing = 0;
  for (size_t i = 0; i < count; ++i) {
    const int64_t are_nans = int64_t{std::min(MagnitudeOf(a[i]), MagnitudeOf(b[i])) > kEndlessBits};
    const int64_t are_same =
        are_nans | int64_t{std::bit_cast<int64_t>(a[i]) == std::bit_cast<int64_t>(b[i])};
    const int64_t difference = std::min(MagnitudeOf(a[i] - b[i]), kEndlessBits) & (are_same - 1);
    const int64_t allowed = std::min(MagnitudeOf(atol + rtol * std::abs(b[i])), kEndlessBits - 1);
    largest = std::max(largest, difference);
    differing += difference > allowed;
  }
  *total = {std::bit_cast<double>(largest), total->differing + differing};
}

void AddWeighted(const double* numbers, size_t count, double weight, double* sums) {
  for (size_t i = 0; i < count; ++i) sums[i] += weight * numbers[i];
}

// A tile of a product is summed in registers.
constexpr size_t kTileRows = 4;
template <typename T>
constexpr size_t kTileColumns = 128 / sizeof(T);

// `left` has whole tiles of rows, and `right` is padded for the last tile of its last row. What a
// tile reads past the end of a row is computed and dropped.
template <typename T>
void MultiplyInTiles(const T* left, const T* right, ProductShape shape, uint8_t* product) {
  constexpr size_t kColumns = kTileColumns<T>;
  const auto [rows, inner, columns] = shape;
  for (size_t top = 0; top < rows; top += kTileRows) {
    for (size_t first = 0; first < columns; first += kColumns) {
      T sums[kTileRows][kColumns] = {};
      for (size_t k = 0; k < inner; ++k) {
        for (size_t row = 0; row < kTileRows; ++row) {
          const T factor = left[(top + row) * inner + k];
          for (size_t i = 0; i < kColumns; ++i)
            sums[row][i] += factor * right[k * columns + first + i];
        }
      }
      for (size_t row = 0; row < std::min(kTileRows, rows - top); ++row) {
        uint8_t* const to = product + ((top + row) * columns + first) * sizeof(T);
        if (first + kColumns <= columns) {
          std::memcpy(to, sums[row], sizeof(sums[row]));
        } else {
          std::memcpy(to, sums[row], (columns - first) * sizeof(T));
        }
      }
    }
  }
}

template <typename T>
void MultiplyAs(const Operand& left, const Operand& right, ProductShape shape,
                std::string_view dtype, MutableBytes product) {
  const auto padded = [dtype](const Operand& matrix, size_t count, size_t padding) {
    const Cast cast(matrix.dtype, dtype);
    CheckLengths(matrix.bytes.size() == count * cast.from_size() && cast.to_size() == sizeof(T));
    std::vector<T> numbers(count + padding);
    cast.Run(matrix.bytes.data(), reinterpret_cast<uint8_t*>(numbers.data()), count);
    return numbers;
  };
  CheckLengths(product.size() == shape.rows * shape.columns * sizeof(T));
  if (product.empty()) return;
  Vectorised<MultiplyInTiles<T>, const T*, const T*, ProductShape, uint8_t*>()(
      padded(left, shape.rows * shape.inner, (kTileRows - 1) * shape.inner).data(),
      padded(right, shape.inner * shape.columns, kTileColumns<T>).data(), shape, product.data());
}

}  // namespace

Statistics StatisticsOf(const Operand& operand) {
  const auto add = Vectorised<AddToStatistics, double*, size_t, Statistics*>();
  Doubles numbers(operand);
  Statistics total;
  for (size_t first = 0; first < numbers.size(); first += kBlockNumbers) {
    const std::span<double> block = numbers.BlockAt(first);
    add(block.data(), block.size(), &total);
  }
  return total;
}

Distance DistanceOf(const Operand& a, const Operand& b, double atol, double rtol) {
  const auto add =
      Vectorised<AddToDistance, const double*, const double*, size_t, double, double, Distance*>();
  Doubles one(a);
  Doubles other(b);
  CheckLengths(one.size() == other.size());
  Distance total;
  for (size_t first = 0; first < one.size(); first += kBlockNumbers) {
    const std::span<double> block = one.BlockAt(first);
    add(block.data(), other.BlockAt(first).data(), block.size(), atol, rtol, &total);
  }
  return total;
}

void WeightedSum(std::span<const Operand> terms, std::span<const double> weights,
                 MutableBytes sum) {
  CheckLengths(!terms.empty() && terms.size() == weights.size());
  const auto add = Vectorised<AddWeighted, const double*, size_t, double, double*>();
  const Cast round("float64", terms[0].dtype);
  const size_t size = sum.size() / round.to_size();
  std::vector<Doubles> all(terms.begin(), terms.end());
  for (const Doubles& term : all) CheckLengths(term.size() == size);
  alignas(64) std::array<double, kBlockNumbers> sums;
  for (size_t first = 0; first < size; first += kBlockNumbers) {
    const size_t count = std::min(kBlockNumbers, size - first);
    std::fill_n(sums.begin(), count, -0.0);  // Only this zero leaves the sign of another.
    for (size_t i = 0; i < all.size(); ++i)
      add(all[i].BlockAt(first).data(), count, weights[i], sums.data());
    round.Run(reinterpret_cast<const uint8_t*>(sums.data()), &sum[first * round.to_size()], count);
  }
}

void MultiplyMatrices(const Operand& left, const Operand& right, ProductShape shape,
                      std::string_view dtype, MutableBytes product) {
  (dtype == "float64" ? MultiplyAs<double> : MultiplyAs<float>)(left, right, shape, dtype, product);
}

}  // namespace tensorkeep
