/* Takes the place of a function of UCX, so that a reader's death cannot abort the process that it reads from.
 *
 * Over TCP, UCX 1.23 answers a read with messages, and calls abort() if one of them cannot be sent. No setting
 * avoids that. Here a failed send counts as done, as it would have a moment before the connection broke. UCX then
 * finds the break on the socket's receiving side, where it handles it. common/transfer/ucx.py decides when to load it.
 */
#include <errno.h>
#include <stdint.h>
#include <sys/socket.h>

enum { UCS_OK = 0, UCS_ERR_NO_PROGRESS = -10 };

int8_t ucs_socket_send_nb(int fd, const void *data, size_t *length) {
    ssize_t sent = send(fd, data, *length, MSG_NOSIGNAL);
    if (sent >= 0) {
        *length = sent;
    } else if (errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM) {
        *length = 0;
        return UCS_ERR_NO_PROGRESS;
    } else {
        shutdown(fd, SHUT_RDWR); /* whatever the error was, nothing may follow the gap */
    }
    return UCS_OK;
}
