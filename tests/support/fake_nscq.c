/* A stand-in for libnvidia-nscq.so.2. It answers from the files in $FAKE_NVML_DIR: see fake_nvml.py. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_IMPLEMENTED = -1, UNEXPECTED_VALUE = -5, DRIVER_ERROR = -7 };

typedef struct { uint8_t bytes[16]; } Uuid;
typedef struct { int8_t result; void *session; } Session;
typedef struct { uint32_t size; uint8_t report[0x2000]; } Report;
typedef struct { uint8_t chain[0x1400]; uint32_t size; } Chain;

static uint8_t nonce[32];

static size_t read_file(const char *name, unsigned index, void *buffer, size_t capacity) {
    char path[4096];
    snprintf(path, sizeof path, "%s/switch-%s-%u", getenv("FAKE_NVML_DIR"), name, index);
    FILE *file = fopen(path, "rb");
    if (!file) return 0;
    size_t size = fread(buffer, 1, capacity, file);
    fclose(file);
    return size;
}

Session nscq_session_create(uint32_t flags) { (void)flags; return (Session){OK, nonce}; }

int8_t nscq_uuid_to_label(const Uuid *uuid, char *label, uint32_t flags) {
    (void)flags;
    sprintf(label, "SWX-%u", uuid->bytes[0]);
    return OK;
}

int8_t nscq_session_set_input(void *session, uint32_t flags, const void *input, uint32_t size) {
    (void)session, (void)flags;
    if (size != sizeof nonce) return UNEXPECTED_VALUE;
    memcpy(nonce, input, size);
    return OK;
}

int8_t nscq_session_path_observe(void *session, const char *path, void *callback, void *data, uint32_t flags) {
    (void)session, (void)flags;
    Uuid uuid = {{0}};
    Report report = {0};
    Chain chain = {0};
    char what[32];
    if (!strcmp(path, "/drv/nvswitch/{device}/uuid")) {
        for (; read_file("chain", uuid.bytes[0], chain.chain, 1); uuid.bytes[0]++)
            ((void (*)(Uuid *, int8_t, Uuid *, void *))callback)(&uuid, OK, &uuid, data);
        return OK;
    }
    if (sscanf(path, "/SWX-%hhu/config/%31s", &uuid.bytes[0], what) != 2) return NOT_IMPLEMENTED;
    if (!strcmp(what, "certificate")) {
        chain.size = read_file("chain", uuid.bytes[0], chain.chain, sizeof chain.chain);
        ((void (*)(Uuid *, int8_t, Chain, void *))callback)(&uuid, OK, chain, data);
        return OK;
    }
    /* Reports are signed beforehand, so only the nonce that they hold can be answered. */
    report.size = read_file("report", uuid.bytes[0], report.report, sizeof report.report);
    if (!report.size || memcmp(report.report + 4, nonce, sizeof nonce)) return DRIVER_ERROR;
    ((void (*)(Uuid *, int8_t, Report, void *))callback)(&uuid, OK, report, data);
    return OK;
}
