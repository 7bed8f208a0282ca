#include "format/json.h"

#include <bit>

#include "base/error.h"

namespace tensorkeep {
namespace {

bool EndsLiteral(char c) {
  return std::string_view(" \n\r\t,:\"[]{}").find(c) != std::string::npos;
}

// Takes what follows a backslash.
char16_t TakeEscape(std::string_view& rest) {
  constexpr std::string_view kLetters = "bfnrt";
  const char letter = rest[0];
  rest.remove_prefix(1);
  if (const size_t at = kLetters.find(letter); at != std::string_view::npos)
    return static_cast<char16_t>("\b\f\n\r\t"[at]);
  if (letter != 'u') return static_cast<uint8_t>(letter);
  const std::optional<uint64_t> unit = ParseNumber(rest.substr(0, 4), 16);
  if (!unit || rest.size() < 4) throw Corrupt("it is not JSON");
  rest.remove_prefix(4);
  return static_cast<char16_t>(*unit);
}

char32_t TakeUtf8(std::string_view& rest) {
  const auto first = static_cast<uint8_t>(rest[0]);
  const size_t length = first < 0x80 ? 1 : std::min<size_t>(std::countl_one(first), rest.size());
  char32_t point = first < 0x80 ? first : first & (0x7f >> length);
  for (const char c : rest.substr(1, length - 1)) point = point << 6 | (c & 0x3f);
  rest.remove_prefix(length);
  return point;
}

}  // namespace

void JsonReader::ThrowNotJson() { throw Corrupt("it is not JSON"); }

void JsonReader::CountItem() {
  if (items_left_-- == 0) throw Error(Code::kLimit, "The tree has too many keys and primitives");
}

std::string_view JsonReader::TakeString() {
  if (Peek() != '"') ThrowNotJson();
  size_t end = 1;
  while (end < rest_.size() && rest_[end] != '"') end += rest_[end] == '\\' ? 2 : 1;
  if (end >= rest_.size()) ThrowNotJson();
  const std::string_view text = rest_.substr(0, end + 1);
  rest_.remove_prefix(text.size());
  return text;
}

std::string_view JsonReader::TakeValue() {
  Peek();
  const std::string_view start = rest_;
  size_t depth = 0;
  do {
    const char next = Peek();
    size_t length = 1;
    if (next == ']' || next == '}' || next == ',' || next == ':' || next == '\0') {
      if (depth == 0 || next == '\0') ThrowNotJson();
      depth -= next == ']' || next == '}' ? 1 : 0;
    } else if (CountItem(); next == '"') {
      TakeString();
      length = 0;
    } else if (next == '[' || next == '{') {
      ++depth;
    } else {
      while (length < rest_.size() && !EndsLiteral(rest_[length])) ++length;
    }
    rest_.remove_prefix(length);
  } while (depth > 0);
  return start.substr(0, start.size() - rest_.size());
}

void JsonReader::CheckEnd() {
  Peek();
  if (!rest_.empty()) ThrowNotJson();
}

std::u16string UnitsOfJsonString(std::string_view json) {
  std::u16string units;
  for (std::string_view rest = Unquoted(json); !rest.empty();) {
    const char32_t point = TakeUtf8(rest);
    if (point == '\\' && !rest.empty()) {
      units += TakeEscape(rest);
    } else if (point < 0x10000) {
      units += static_cast<char16_t>(point);
    } else {
      units += static_cast<char16_t>(0xd800 + ((point - 0x10000) >> 10));
      units += static_cast<char16_t>(0xdc00 + (point & 0x3ff));
    }
  }
  return units;
}

std::string ToUtf8(std::u16string_view units) {
  std::string text;
  for (size_t i = 0; i < units.size(); ++i) {
    char32_t point = units[i];
    if (point >> 10 == 0xd800 >> 10 && i + 1 < units.size() && units[i + 1] >> 10 == 0xdc00 >> 10) {
      point = 0x10000 + ((point & 0x3ff) << 10) + (units[++i] & 0x3ff);
    } else if (point >= 0xd800 && point < 0xe000) {
      point = 0xfffd;
    }
    const int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    text += static_cast<char>((more == 0 ? 0 : 0xff80 >> more) | point >> (6 * more));
    for (int shift = 6 * more - 6; shift >= 0; shift -= 6)
      text += static_cast<char>(0x80 | (point >> shift & 0x3f));
  }
  return text;
}

void AppendEscaped(std::string& out, std::string_view text, char quote) {
  size_t start = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != quote && text[i] != '\\') continue;
    out.append(text.substr(start, i - start)).push_back('\\');
    start = i;
  }
  out += text.substr(start);
}

}  // namespace tensorkeep
