# Builds the fake libcuda, libcublas, libcublasLt and libnvidia-ml against NVIDIA's own headers.
#   make OUT=FOLDER [CUDA_INCLUDE=FOLDER] [NVML_INCLUDE=FOLDER]

CUDA_INCLUDE ?= /usr/local/cuda/include
NVML_INCLUDE ?= $(CUDA_INCLUDE)
FLAGS = -O2 -g -shared -fPIC -Wall -Wextra -Werror -isystem $(CUDA_INCLUDE) -isystem $(NVML_INCLUDE)
# A misaligned vector access faults on a card, so it must here.
KERNEL_FLAGS = -Wno-unknown-pragmas -fno-strict-aliasing -fcf-protection=none -fno-semantic-interposition -Wl,-Bsymbolic \
	-fsanitize=alignment -fsanitize-undefined-trap-on-error
ON_DRIVER = $(OUT)/libcuda.so.1 -Wl,-rpath,'$$ORIGIN'

all: $(addprefix $(OUT)/,libcuda.so libcublas.so libcublasLt.so libnvidia-ml.so.1)

# cudarc tries the unversioned names first, and must not find a toolkit's.
$(OUT)/libcuda.so: $(OUT)/libcuda.so.1
	ln -sf libcuda.so.1 $@

$(OUT)/libcuda.so.1: driver.cpp memory.cpp stream.cpp launch.cpp $(wildcard *.h ../kernels/*) $(OUT)/names.inc
	$(CXX) -std=c++17 $(FLAGS) $(KERNEL_FLAGS) -I$(OUT) -Wl,-soname,libcuda.so.1 $(filter %.cpp,$^) -o $@

$(OUT)/libcublas.so: blas.cpp $(OUT)/libcuda.so.1
	$(CXX) -std=c++17 $(FLAGS) $< $(ON_DRIVER) -o $@

$(OUT)/libcublasLt.so: blas_lt.cpp $(OUT)/libcuda.so.1
	$(CXX) -std=c++17 $(FLAGS) $< $(ON_DRIVER) -o $@

$(OUT)/libnvidia-ml.so.1: nvml.c state.h | $(OUT)
	$(CC) $(FLAGS) -D_GNU_SOURCE $< -o $@

$(OUT)/names.inc: ../kernels/names.txt | $(OUT)
	sed 's/.*/KERNEL(&),/' $< >$@

$(OUT):
	mkdir -p $@
