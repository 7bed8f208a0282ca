#pragma once

#include <string>
#include <string_view>

namespace tensorkeep {

// A JsonReader finds the values in a text that may be hostile, without parsing them. It checks only
// what decides where a value ends, and throws kCorrupt.
class JsonReader {
 public:
  // Past `most_items` values, it throws kLimit.
  explicit JsonReader(std::string_view text, size_t most_items = SIZE_MAX)
      : rest_(text), items_left_(most_items) {}

  // The next character that is no white space, or 0 at the end.
  char Peek() {
    while (!rest_.empty() && IsSpace(rest_[0])) rest_.remove_prefix(1);
    return rest_.empty() ? '\0' : rest_[0];
  }

  bool TryToTake(char character) {
    if (Peek() != character) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void Take(char character) {
    if (!TryToTake(character)) ThrowNotJson();
  }

  // Both functions return the value's text, a string's with its quotes.
  std::string_view TakeValue();
  std::string_view TakeString();

  // Calls `take` for each element of an array, or each member of an object.
  void ForEach(char open, char close, const auto& take) {
    Take(open);
    if (TryToTake(close)) return;
    do {
      take();
    } while (TryToTake(','));
    Take(close);
  }

  void CheckEnd();

 private:
  static bool IsSpace(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }
  [[noreturn]] static void ThrowNotJson();
  void CountItem();

  std::string_view rest_;
  size_t items_left_;
};

// The text of a JSON string between its quotes, with any escapes as they are.
inline std::string_view Unquoted(std::string_view json) { return json.substr(1, json.size() - 2); }

// The UTF-16 code units of a string that TakeString has returned.
std::u16string UnitsOfJsonString(std::string_view json);

// A lone surrogate becomes U+FFFD.
std::string ToUtf8(std::u16string_view units);

// Appends a text that has no control characters, with a backslash before each backslash and
// `quote`.
void AppendEscaped(std::string& out, std::string_view text, char quote = '"');

}  // namespace tensorkeep
