# `make` has llama.cpp's build read this. llama-cpp-python forces the library `common` on, with its HTTP client,
# and never loads it. Nothing here bears on the libraries that run a model.
set(LLAMA_BUILD_COMMON OFF)
