"""An HTTPS proxy with a certificate authority of its own, behind which the scripted model is a maker's usual host.

It never opens a connection: it answers for its hosts itself, and refuses any other with 403.
"""

import ssl
from contextlib import contextmanager

from .connections import Handler, listening


@contextmanager
def company_proxy(model, hosts):
    """The variables that send a client through it. A host is "name", for port 443, or "name:port"."""
    import trustme  # slow, and most tests do without

    endpoints = {host if ":" in host else f"{host}:443" for host in hosts}
    authority = trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(*(host.partition(":")[0] for host in hosts)).configure_cert(tls)
    with authority.cert_pem.tempfile() as roots, listening(_Proxy, model=model, endpoints=endpoints, tls=tls) as url:
        yield {"HTTPS_PROXY": url, "SSL_CERT_FILE": roots, "NODE_EXTRA_CA_CERTS": roots}


class _Proxy(Handler):
    def answer(self):
        self.server.model.proxied.append(self.path)
        if self.command != "CONNECT" or self.path not in self.server.endpoints:
            self.send_error(403, "The test rig's proxy does not serve this host")
            return
        self.send_response(200)
        self.end_headers()
        self.close_connection = True
        # On a duplicate, since wrapping disarms the socket by which the server ends this connection.
        with self.server.tls.wrap_socket(self.connection.dup(), server_side=True) as secured:
            Handler(secured, self.client_address, self.server)

    do_CONNECT = do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer
