// Preloaded, this stands in for a host whose rmem_max and wmem_max are 208 KiB. Those are not a namespace's to set.
#define _GNU_SOURCE
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static const int CAP = 212992;

int setsockopt(int socket, int level, int name, const void *value, socklen_t len) {
    int is_size = name == SO_RCVBUF || name == SO_SNDBUF || name == SO_RCVBUFFORCE || name == SO_SNDBUFFORCE;
    if (level == SOL_SOCKET && is_size && *(const int *)value > CAP) value = &CAP;
    return syscall(SYS_setsockopt, socket, level, name, value, len);
}
