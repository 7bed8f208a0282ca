#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <system_error>

#include "base/text.h"

namespace tensorkeep {

// The codes of CheckpointError that native code can cause.
enum class Code {
  kInvalidArgument,
  kNotFound,
  kAlreadyExists,
  kCorrupt,
  kMismatch,
  kUnsupported,
  kLimit,
  kIo,
  kTimeout,
  kAborted,
};

// The codes as CheckpointError spells them.
inline constexpr std::array<std::string_view, 10> kCodeNames = {
    "INVALID_ARGUMENT", "NOT_FOUND",   "ALREADY_EXISTS", "CORRUPT",
    "MISMATCH",         "UNSUPPORTED", "LIMIT",          "IO",
    "TIMEOUT",          "ABORTED"};

inline std::string_view NameOf(Code code) { return kCodeNames.at(static_cast<size_t>(code)); }

// kIo for a name that is not known.
inline Code CodeNamed(std::string_view name) {
  for (size_t i = 0; i < kCodeNames.size(); ++i) {
    if (kCodeNames[i] == name) return static_cast<Code>(i);
  }
  return Code::kIo;
}

// The only exception that native code throws on purpose. Its message is shown to users.
class Error : public std::exception {
 public:
  Error(Code code, const std::string& message, int system_error = 0)
      : message_(std::make_shared<const std::string>(message)),
        code_(code),
        system_error_(system_error) {}

  const char* what() const noexcept override { return message_ ? message_->c_str() : ""; }
  Code code() const { return code_; }

  // The errno behind the failure, or 0.
  int system_error() const { return system_error_; }

  // The same failure, said to have happened in `place`.
  Error In(std::string_view place) const {
    return {code_, Concat(place, ": ", what()), system_error_};
  }

  // The failure with its `place` if it is damage. Other failures name their own places.
  Error InIfCorrupt(std::string_view place) const {
    return code_ == Code::kCorrupt ? In(place) : *this;
  }

 private:
  // Copies on several threads have it in common. std::runtime_error would count them inside the
  // standard library, where ThreadSanitizer cannot see that and reports a race.
  std::shared_ptr<const std::string> message_;
  Code code_;
  int system_error_;
};

template <typename... Parts>
Error Corrupt(const Parts&... parts) {
  return {Code::kCorrupt, Concat(parts...)};
}

// The value of an enumeration, by its name in a table that has the same order.
template <typename Enum, typename Table, typename NameOfRow = std::identity>
Enum Named(std::string_view name, const Table& table, NameOfRow name_of = {}) {
  const auto found = std::ranges::find(
      table, name, [&](const auto& row) { return std::string_view(std::invoke(name_of, row)); });
  if (found == table.end()) throw Error(Code::kUnsupported, Concat("\"", name, "\" is not known"));
  return static_cast<Enum>(found - table.begin());
}

// A failed system call: "cannot write /a/b: No space left on device".
inline Error SystemError(int number, std::string_view action, std::string_view path) {
  return {Code::kIo,
          Concat("cannot ", action, " ", path, ": ", std::generic_category().message(number)),
          number};
}

// The exception in flight, as an Error.
inline Error CurrentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {Code::kLimit, "out of memory"};
  } catch (const std::exception& error) {
    return {Code::kIo, error.what()};
  }
}

}  // namespace tensorkeep
