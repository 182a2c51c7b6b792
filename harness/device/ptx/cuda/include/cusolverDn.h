// What torch's headers need of this library. It is used only where NVIDIA's own header is missing.
#pragma once

#include <cusolver_common.h>

typedef struct cusolverDnContext* cusolverDnHandle_t;
