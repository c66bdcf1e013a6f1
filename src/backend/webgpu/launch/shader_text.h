// WGSL has no templates, so our shaders are expanded as text:
//
//   ${NAME}                      is replaced by a variable's value
//   #if NAME, #if !NAME, #else   keep lines if a variable is not 0
//   #for i COUNT                 repeats lines, with ${i} from 0; COUNT is a number or a variable
//   #end                         closes either
//
// Unrolling gives each accumulator a name of its own, which some compilers need to keep it in a register.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace ridgeline::webgpu {

using Variables = std::map<std::string, std::string, std::less<>>;

// The text of shaders/NAME.wgsl, which the build embeds.
std::string_view shader_source(std::string_view name);

void expand(std::string_view source, Variables variables, std::string& text);

}  // namespace ridgeline::webgpu
