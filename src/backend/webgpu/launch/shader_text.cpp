#include "backend/webgpu/launch/shader_text.h"

#include <algorithm>
#include <cctype>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

std::string value_of(const Variables& variables, const std::string& name) {
  if (!name.empty() && std::isdigit(name[0]) != 0) return name;
  const auto found = variables.find(name);
  if (found == variables.end())
    throw std::logic_error(concatenate("a shader uses the unknown variable ", name));
  return found->second;
}

void append_line(std::string line, const Variables& variables, std::string& text) {
  for (size_t start = line.find("${"); start != std::string::npos; start = line.find("${", start)) {
    const size_t end = line.find('}', start);
    line.replace(start, end + 1 - start, value_of(variables, line.substr(start + 2, end - start - 2)));
  }
  text += line + '\n';
}

// An #if or a #for that has not been closed. An #if counts as a loop of one turn or none.
struct Block {
  size_t first_line;
  std::string counter;
  int turn;
  int turns;
};

}  // namespace

void expand(std::string_view source, Variables variables, std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream{std::string(source)};
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  std::vector<Block> open;
  for (size_t index = 0; index < lines.size(); ++index) {
    const bool active = std::ranges::all_of(open, [](const Block& block) { return block.turns > 0; });
    std::string directive;
    std::string first;
    std::string second;
    std::istringstream(lines[index]) >> directive >> first >> second;
    if (directive == "#if") {
      const bool negated = first.starts_with('!');
      const bool holds = active && (value_of(variables, first.substr(negated ? 1 : 0)) != "0") != negated;
      open.push_back({index, "", 0, holds ? 1 : 0});
    } else if (directive == "#else") {
      open.back().turns = 1 - open.back().turns;
    } else if (directive == "#for") {
      open.push_back({index, first, 0, active ? std::stoi(value_of(variables, second)) : 0});
      variables[first] = std::to_string(0);
    } else if (directive == "#end") {
      if (Block& block = open.back(); ++block.turn < block.turns) {
        variables[block.counter] = std::to_string(block.turn);
        index = block.first_line;
      } else {
        open.pop_back();
      }
    } else if (active && !directive.starts_with("//")) {
      append_line(lines[index], variables, text);
    }
  }
}

}  // namespace ridgeline::webgpu
