# Sets `variable` to the include folder of a Python package, without importing the package. A value given on the
# command line wins. The result is not cached, because pip builds each time in a new environment. A fourth
# argument names the package's folder of headers, if that is not `include`.
function(find_package_headers variable package header)
  if(NOT ${variable} AND Python_EXECUTABLE)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
        "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    set(subfolder ${ARGN} include)
    list(GET subfolder 0 subfolder)
    set(${variable} "${folder}/${subfolder}")
  endif()
  if(NOT EXISTS "${${variable}}/${header}")
    message(FATAL_ERROR "${header} not found: install the build requirements listed in pyproject.toml, "
      "or set ${variable}")
  endif()
  set(${variable} "${${variable}}" PARENT_SCOPE)
endfunction()
