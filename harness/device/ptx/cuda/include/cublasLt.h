// What torch's headers need of this library. It is used only where NVIDIA's own header is missing.
#pragma once

#include <cublas_v2.h>

typedef struct cublasLtContext* cublasLtHandle_t;
