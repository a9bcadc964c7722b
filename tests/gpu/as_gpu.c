/* Preloaded, this makes PoCL's CPU device pass for an Intel GPU, since OpenVINO's GPU plugin takes no other kind. */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <dlfcn.h>
#include <string.h>

/* The function of that name in the OpenCL loader, which this library is linked against. */
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

/* AUTO passes over a GPU without "Intel" in its name, and the plugin has INT8 kernels for one with "Xe". */
static const char NAME[] = "PoCL in place of an Intel Xe GPU";

/* PoCL's subgroups are not Intel's, and kernels that use them give wrong numbers. The plugin then takes plain ones. */
static void hide_subgroups(char *extensions) {
    for (char *word = extensions; *word; word += strspn(word, " ")) {
        size_t length = strcspn(word, " ");
        if (memmem(word, length, "subgroup", strlen("subgroup")))
            memset(word, ' ', length);
        word += length;
    }
}

cl_int clGetDeviceIDs(cl_platform_id platform, cl_device_type type, cl_uint room, cl_device_id *found, cl_uint *count) {
    return REAL(clGetDeviceIDs)(platform, type == CL_DEVICE_TYPE_GPU ? CL_DEVICE_TYPE_ALL : type, room, found, count);
}

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info name, size_t room, void *value, size_t *size) {
    if (name == CL_DEVICE_NAME) {
        if (value && room < sizeof NAME)
            return CL_INVALID_VALUE;
        if (value)
            memcpy(value, NAME, sizeof NAME);
        if (size)
            *size = sizeof NAME;
        return CL_SUCCESS;
    }
    cl_int status = REAL(clGetDeviceInfo)(device, name, room, value, size);
    if (status == CL_SUCCESS && value && name == CL_DEVICE_TYPE)
        *(cl_device_type *)value = CL_DEVICE_TYPE_GPU;
    if (status == CL_SUCCESS && value && name == CL_DEVICE_EXTENSIONS)
        hide_subgroups(value);
    return status;
}
