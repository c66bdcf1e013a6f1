# Run as a script: writes OUTPUT, which defines shader_source over the WGSL files of FOLDER.
file(GLOB shaders "${FOLDER}/*.wgsl")
set(cases "")
foreach(shader ${shaders})
  get_filename_component(name "${shader}" NAME_WE)
  file(READ "${shader}" text)
  string(APPEND cases "  if (name == \"${name}\") return R\"wgsl(${text})wgsl\";\n")
endforeach()
file(WRITE "${OUTPUT}" "#include <stdexcept>
#include \"backend/webgpu/launch/shader_text.h\"
std::string_view ridgeline::webgpu::shader_source(std::string_view name) {
${cases}  throw std::logic_error(\"there is no such shader\");
}
")
