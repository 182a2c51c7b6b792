// What torch's headers need of this library. It is used only where NVIDIA's own header is missing.
#pragma once

typedef enum { CUSOLVER_STATUS_SUCCESS = 0 } cusolverStatus_t;
