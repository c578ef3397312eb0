# Writes OUTPUT, which defines source_digest() of recipe/bundle.h, from the files SOURCES.
set(hashes "")
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" hash)
  string(APPEND hashes "${hash}")
endforeach()
string(SHA256 digest "${hashes}")
file(WRITE "${OUTPUT}" "#include \"recipe/bundle.h\"\n"
     "std::string_view rocke::recipe::source_digest() { return \"${digest}\"; }\n")
