#include "codec/cast.h"

#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "codec/ggml_blocks.h"
#include "codec/small_float.h"
#include "codec/vectorised.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tensorkeep {
namespace {

// Each kind of element has its Bits in memory, Widen from those, Narrow to those, and its Bounds.

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr Bounds kNoBounds{-kInfinity, kInfinity, 0, 0, true, true};

// A number rounds to `highest` until it is half a step past it.
Bounds BoundsOfFloat(double highest, double before, bool has_infinity, bool has_nan) {
  const double above = highest + (highest - before) / 2;
  return {-above, above, -highest, highest, has_infinity, has_nan};
}

struct Bool {
  using Bits = uint8_t;
  static float Widen(Bits bits) { return bits != 0 ? 1 : 0; }
  static Bits Narrow(auto value) { return value != 0 ? 1 : 0; }
  static Bounds GetBounds() { return {-1, 2}; }
};

template <typename T>
struct Integer {
  using Bits = T;
  using Range = std::numeric_limits<T>;

  static Bounds GetBounds() {
    return {static_cast<double>(Range::min()) - 1, static_cast<double>(Range::max()) + 1};
  }

  static auto Widen(T bits) {
    if constexpr (sizeof(T) <= 2) {
      return static_cast<float>(bits);
    } else {
      return std::conditional_t<std::is_same_v<T, uint64_t>, uint64_t, int64_t>{bits};
    }
  }

  template <typename Wide>
  static T Narrow(Wide value) {
    if constexpr (std::is_integral_v<Wide>) {
      if (std::cmp_less(value, Range::min())) return Range::min();
      if (std::cmp_greater(value, Range::max())) return Range::max();
    } else {
      // This form has no branches, so compilers turn it into vector code.
      if constexpr (sizeof(T) <= 2 && std::is_same_v<Wide, float>) {
        const auto bits = std::bit_cast<uint32_t>(value);
        const uint32_t absolute = bits & 0x7fffffff;
        const uint32_t limited =
            Select(absolute > 0x7f800000, 0U, std::min(absolute, std::bit_cast<uint32_t>(0x1p20F)));
        const auto whole =
            static_cast<int32_t>(std::bit_cast<float>(limited | (bits & 0x80000000)));
        return static_cast<T>(
            std::min<int32_t>(std::max<int32_t>(whole, Range::min()), Range::max()));
      }
      if (value != value) return 0;
      if (value <= static_cast<Wide>(Range::min())) return Range::min();
      if (value >= static_cast<Wide>(Range::max())) return Range::max();
    }
    return static_cast<T>(value);
  }
};

// An integer in the low bits of a byte.
template <int Width, bool IsSigned>
struct TinyInteger {
  using Bits = uint8_t;
  static constexpr int kMask = (1 << Width) - 1;
  static constexpr int kMin = IsSigned ? -(1 << (Width - 1)) : 0;

  static Bounds GetBounds() { return {kMin - 1, kMin + kMask + 1}; }
  static float Widen(Bits bits) { return static_cast<float>(((bits - kMin) & kMask) + kMin); }
  static Bits Narrow(auto value) {
    const int whole = std::clamp<int>(Integer<int16_t>::Narrow(value), kMin, kMin + kMask);
    return static_cast<Bits>(whole & kMask);
  }
};

template <typename T>
struct Float {
  using Bits = T;
  static T Widen(T bits) { return bits; }
  static T Narrow(auto value) { return static_cast<T>(value); }
  static Bounds GetBounds() {
    constexpr T kHighest = std::numeric_limits<T>::max();
    return BoundsOfFloat(kHighest, std::nextafter(kHighest, T{0}), true, true);
  }
};

// A double that rounds to a small float as the integer itself would: its last bit stands for all
// that were cut off.
template <typename Wide>
double RoundToOdd(Wide value) {
  const bool negative = std::cmp_less(value, 0);
  auto magnitude = static_cast<uint64_t>(value);
  if (negative) magnitude = -magnitude;
  if (magnitude >> 53 != 0 && (magnitude & 0x7ff) != 0) magnitude = magnitude >> 11 << 11 | 0x800;
  return negative ? -static_cast<double>(magnitude) : static_cast<double>(magnitude);
}

template <typename Format>
struct Small : Format {
  static Bounds GetBounds() {
    if constexpr (std::is_same_v<Format, PowerOfTwo>) {
      return {-std::numeric_limits<double>::denorm_min(), 0x1.8p127, 0, 0x1p127, false, true};
    } else {
      Bounds bounds =
          BoundsOfFloat(Format::Widen(Format::kHighest), Format::Widen(Format::kHighest - 1),
                        Format::kHasInfinity, Format::kHasNan);
      // A tie rounds to the even neighbour, which in float8_e4m3fn is the highest number.
      if constexpr (Format::kHighest % 2 == 0) {
        bounds.above = std::nextafter(bounds.above, kInfinity);
        bounds.below = -bounds.above;
      }
      return bounds;
    }
  }

  template <typename Wide>
  static typename Format::Bits Narrow(Wide value) {
    if constexpr (std::is_integral_v<Wide>) {
      return Format::Narrow(RoundToOdd(value));
    } else {
      return Format::Narrow(value);
    }
  }
};

template <int ExponentBits, int MantissaBits, Specials Kind,
          int Bias = (1 << (ExponentBits - 1)) - 1>
using Tiny = Small<SmallFloat<uint8_t, ExponentBits, MantissaBits, Kind, Bias>>;

template <typename Kind>
using WideOf = decltype(Kind::Widen({}));

template <typename Kind>
void WidenAll(const uint8_t* __restrict from, uint8_t* __restrict to, size_t count) {
  using Bits = typename Kind::Bits;
  for (size_t i = 0; i < count; ++i) {
    Store(to + i * sizeof(WideOf<Kind>), Kind::Widen(Load<Bits>(from + i * sizeof(Bits))));
  }
}

template <typename Wide, typename Kind>
void NarrowAll(const uint8_t* __restrict from, uint8_t* __restrict to, size_t count) {
  using Bits = typename Kind::Bits;
  for (size_t i = 0; i < count; ++i) {
    Store<Bits>(to + i * sizeof(Bits), Kind::Narrow(Load<Wide>(from + i * sizeof(Wide))));
  }
}

using Kernel = void (*)(const uint8_t*, uint8_t*, size_t);

template <Kernel kLoop>
Kernel VectorKernel() {
  return Vectorised<kLoop, const uint8_t*, uint8_t*, size_t>();
}

struct Element {
  std::string_view name;
  size_t size;
  WideType wide;
  Bounds bounds;
  Kernel widen;
  std::array<Kernel, 4> narrow;  // By WideType.
};

template <typename Kind>
Element Describe(std::string_view name) {
  using Wide = WideOf<Kind>;
  constexpr WideType kWide = std::is_floating_point_v<Wide>
                                 ? (sizeof(Wide) == 4 ? kFloat : kDouble)
                                 : (std::is_signed_v<Wide> ? kSigned : kUnsigned);
  Element element{name,
                  sizeof(typename Kind::Bits),
                  kWide,
                  Kind::GetBounds(),
                  WidenAll<Kind>,
                  {NarrowAll<float, Kind>, NarrowAll<double, Kind>, NarrowAll<int64_t, Kind>,
                   NarrowAll<uint64_t, Kind>}};
  if constexpr (sizeof(typename Kind::Bits) <= 2) {
    element.widen = VectorKernel<WidenAll<Kind>>();
  }
  if constexpr (sizeof(typename Kind::Bits) <= 2 || std::is_floating_point_v<Wide>) {
    element.narrow[kFloat] = VectorKernel<NarrowAll<float, Kind>>();
    element.narrow[kDouble] = VectorKernel<NarrowAll<double, Kind>>();
  }
  if (std::is_same_v<Wide, typename Kind::Bits>) element.widen = element.narrow[kWide] = nullptr;
  return element;
}

#if defined(__x86_64__)

__attribute__((target("avx,f16c"))) void WidenFloat16(const uint8_t* from, uint8_t* to,
                                                      size_t count) {
  for (; count >= 8; count -= 8, from += 16, to += 32) {
    _mm256_storeu_ps(reinterpret_cast<float*>(to),
                     _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  WidenAll<Float16>(from, to, count);
}

__attribute__((target("avx,f16c"))) void NarrowToFloat16(const uint8_t* from, uint8_t* to,
                                                         size_t count) {
  for (; count >= 8; count -= 8, from += 32, to += 16) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(_mm256_loadu_ps(reinterpret_cast<const float*>(from)),
                                     _MM_FROUND_TO_NEAREST_INT));
  }
  NarrowAll<float, Float16>(from, to, count);
}

#elif defined(__aarch64__)

void WidenFloat16(const uint8_t* from, uint8_t* to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    __fp16 half;
    std::memcpy(&half, from + 2 * i, sizeof half);
    Store<float>(to + 4 * i, half);
  }
}

void NarrowToFloat16(const uint8_t* from, uint8_t* to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const auto half = static_cast<__fp16>(Load<float>(from + 4 * i));
    std::memcpy(to + 2 * i, &half, sizeof half);
  }
}

#endif

Element DescribeFloat16() {
  Element element = Describe<Small<Float16>>("float16");
#if defined(__x86_64__) || defined(__aarch64__)
  if (CpuHas(CpuFeature::kFloat16)) {
    element.widen = WidenFloat16;
    element.narrow[kFloat] = NarrowToFloat16;
  }
#endif
  return element;
}

const Element& ElementNamed(std::string_view name) {
  static const std::array elements = {
      Describe<Bool>("bool"),
      Describe<Integer<int8_t>>("int8"),
      Describe<Integer<int16_t>>("int16"),
      Describe<Integer<int32_t>>("int32"),
      Describe<Integer<int64_t>>("int64"),
      Describe<Integer<uint8_t>>("uint8"),
      Describe<Integer<uint16_t>>("uint16"),
      Describe<Integer<uint32_t>>("uint32"),
      Describe<Integer<uint64_t>>("uint64"),
      DescribeFloat16(),
      Describe<Small<BFloat16>>("bfloat16"),
      Describe<Float<float>>("float32"),
      Describe<Float<double>>("float64"),
      Describe<TinyInteger<2, true>>("int2"),
      Describe<TinyInteger<4, true>>("int4"),
      Describe<TinyInteger<2, false>>("uint2"),
      Describe<TinyInteger<4, false>>("uint4"),
      Describe<Tiny<2, 1, Specials::kFinite>>("float4_e2m1fn"),
      Describe<Tiny<2, 3, Specials::kFinite>>("float6_e2m3fn"),
      Describe<Tiny<3, 2, Specials::kFinite>>("float6_e3m2fn"),
      Describe<Tiny<3, 4, Specials::kIeee>>("float8_e3m4"),
      Describe<Tiny<4, 3, Specials::kIeee>>("float8_e4m3"),
      Describe<Tiny<4, 3, Specials::kFn>>("float8_e4m3fn"),
      Describe<Tiny<4, 3, Specials::kFnuz, 8>>("float8_e4m3fnuz"),
      Describe<Tiny<4, 3, Specials::kFnuz, 11>>("float8_e4m3b11fnuz"),
      Describe<Tiny<5, 2, Specials::kIeee>>("float8_e5m2"),
      Describe<Tiny<5, 2, Specials::kFnuz, 16>>("float8_e5m2fnuz"),
      Describe<Small<PowerOfTwo>>("float8_e8m0fnu"),
  };
  if (name == "complex64") name = "float32";
  if (name == "complex128") name = "float64";
  const auto found = std::ranges::find(elements, name, &Element::name);
  if (found == elements.end()) throw Error(Code::kInvalidArgument, Concat(name, " is no dtype"));
  return *found;
}

}  // namespace

Cast::Cast(std::string_view from, std::string_view to, bool saturates)
    : saturates_(saturates), keeps_zeros_(from != "float8_e8m0fnu") {
  const GgmlBlock* const block = FindGgmlBlock(from);
  const Element& source = ElementNamed(block != nullptr ? "float32" : from);
  const Element& target = ElementNamed(to);
  if (from.starts_with("complex") != to.starts_with("complex")) {
    throw Error(Code::kInvalidArgument, Concat("there is no cast from ", from, " to ", to));
  }
  if (from.starts_with("complex")) numbers_ = 2;
  if (block != nullptr) numbers_ = widened_together_ = block->elements;
  from_size_ = block != nullptr ? block->bytes : source.size * numbers_;
  to_size_ = target.size * numbers_;
  if (from == to) return;
  widen_ = block != nullptr ? block->dequantize : source.widen;
  narrow_ = target.narrow[source.wide];
  to_name_ = target.name;
  const Bounds& bounds = to == "bool" ? kNoBounds : target.bounds;
  if (!bounds.Contains(source.bounds)) range_.emplace(source.wide, bounds);
}

const uint8_t* Cast::Fit(const uint8_t* wide, size_t count, uint8_t* room) const {
  if (!range_ || range_->HoldsAll(wide, count)) return wide;
  if (!saturates_) {
    throw Error(Code::kLimit,
                Concat("it holds ", range_->FirstOutside(wide, count), ", and ", to_name_,
                       " cannot; choose a wider dtype, or ask for saturation"));
  }
  range_->Saturate(wide, room, count);
  return room;
}

void Cast::Run(const uint8_t* from, uint8_t* to, size_t count) const {
  if (widen_ == nullptr && narrow_ == nullptr) {
    std::copy_n(from, count * from_size_, to);
  } else if (widen_ == nullptr && !range_) {
    narrow_(from, to, count * numbers_);
  } else if (narrow_ == nullptr) {
    widen_(from, to, count * numbers_ / widened_together_);
  } else {
    constexpr size_t kNumbers = 1024;  // Stays in the first-level cache.
    alignas(64) std::array<uint8_t, 8 * kNumbers> wide;
    const size_t step = kNumbers / numbers_;
    for (size_t done = 0; done < count; done += step) {
      const size_t now = std::min(step, count - done) * numbers_;
      const uint8_t* const source = from + done * from_size_;
      if (widen_ != nullptr) widen_(source, wide.data(), now / widened_together_);
      narrow_(Fit(widen_ != nullptr ? wide.data() : source, now, wide.data()), to + done * to_size_,
              now);
    }
  }
}

}  // namespace tensorkeep
