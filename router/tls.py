"""The router's certificate."""

import ssl

from common.errors import StartupError
from router.settings import ServingSettings


def tls_context(settings: ServingSettings) -> ssl.SSLContext | None:
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile
    if certificate is None:
        if key:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask the terminal for one
    except OSError as error:
        files = f"{certificate} and {key}" if key else f"{certificate}, without a --ssl-keyfile,"
        raise StartupError(f"cannot load {files} as a PEM certificate and its unencrypted key: {error}") from error
    return context
