// Cuts PTX text into words, strings and single marks, and drops its comments.
#pragma once

#include <string_view>

#include "program.h"

class Tokens {
 public:
  Tokens(const std::string &source, const Module &module) : rest(source), module(module) { advance(); }

  // Empty at the end of the text.
  std::string_view peek() const { return token; }
  int line() const { return token_line; }

  std::string next() {
    if (token.empty()) refuse("the text ends too early");
    const std::string taken(token);
    advance();
    return taken;
  }
  bool take(std::string_view expected) { return token == expected && (advance(), true); }
  void expect(const char *expected) {
    if (!take(expected)) refuse(text("expected `%s`", expected));
  }
  void skip_line() {
    for (const int skipped = token_line; !token.empty() && token_line == skipped;) advance();
  }

  bool is_at_number() const { return !token.empty() && (isdigit(token[0]) || token == "-"); }
  // An integer, or the bits of a float such as 0f3F800000.
  int64_t number() {
    const bool is_negative = take("-");
    const std::string word = next();
    const bool is_float = word.size() > 2 && word[0] == '0' && std::strchr("fFdD", word[1]);
    char *end;
    const uint64_t value = is_float ? std::strtoull(&word[2], &end, 16) : std::strtoull(&word[0], &end, 0);
    if ((*end && std::strcmp(end, "U")) || (is_float && is_negative))
      refuse("cannot read the number " + word);
    return is_negative ? -value : value;
  }

  [[noreturn]] void refuse(const std::string &why) const {
    throw Fault{UNSUPPORTED, why + ", at " + module.quote(token_line)};
  }

 private:
  std::string_view rest, token;
  const Module &module;
  int token_line = 1, rest_line = 1;

  bool starts_with(std::string_view start, size_t at = 0) const {
    return rest.substr(at, start.size()) == start;
  }
  size_t past(std::string_view end, size_t from) const {
    const size_t found = rest.find(end, from);
    return found == rest.npos ? rest.size() : found + end.size();
  }
  void skip(size_t count) {
    for (const char c : rest.substr(0, count)) rest_line += c == '\n';
    rest.remove_prefix(count);
  }

  // An opcode includes its modifiers, but each directive in `.reg.b32` is a word.
  size_t word_length() const {
    size_t at = rest[0] == '.';
    while (at < rest.size()) {
      const char c = rest[at];
      if (starts_with("::", at)) at += 2;
      else if (isalnum(c) || c == '_' || c == '$' || c == '%' || (c == '.' && rest[0] != '.')) at++;
      else break;
    }
    return at;
  }

  void advance() {
    for (;;) {
      if (!rest.empty() && isspace(rest[0])) skip(1);
      else if (starts_with("//")) skip(past("\n", 2));
      else if (starts_with("/*")) skip(past("*/", 2));
      else break;
    }
    token = {};
    if (rest.empty()) return;
    token = rest.substr(0, rest[0] == '"' ? past("\"", 1) : std::max<size_t>(word_length(), 1));
    token_line = rest_line;
    skip(token.size());
  }
};
