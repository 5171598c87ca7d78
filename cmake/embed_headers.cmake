# Writes OUTPUT, a C++ file that holds the text of each of HEADERS. Run with `cmake -P`.
set(entries "")
foreach(header IN LISTS HEADERS)
  cmake_path(GET header FILENAME name)
  file(READ "${header}" text)
  string(APPEND entries "      {\"${name}\", R\"spotweld(${text})spotweld\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"cuda/jit/source.hpp\"

const std::vector<spotweld::cuda::Header>& spotweld::cuda::kernel_headers() {
  static const std::vector<Header> headers{
${entries}  };
  return headers;
}
")
