"""A mail server on loopback that insists on TLS and a login, and keeps each mail as a line of JSON.

Arguments: starttls|implicit|plain FOLDER, which holds cert.pem and key.pem. Prints its port.
It refuses the address `nobody@`, and defers all mail while FOLDER/deferring exists.
"""

import asyncio
import email
import email.policy
import json
import ssl
import sys
from pathlib import Path
from typing import Any

from aiosmtpd.smtp import SMTP, AuthResult

mode, folder = sys.argv[1], Path(sys.argv[2])


class Keeper:
    async def handle_RCPT(
        self, server: Any, session: Any, envelope: Any, address: str, options: Any
    ) -> str:
        if address.startswith("nobody@"):
            return "550 no such user"
        if (folder / "deferring").exists():
            return "451 try again later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server: Any, session: Any, envelope: Any) -> str:
        mail: Any = email.message_from_bytes(envelope.content, policy=email.policy.default)
        kept = {
            "to": envelope.rcpt_tos,
            "headers": {name.lower(): str(value) for name, value in mail.items()},
            "subject": str(mail["subject"]),
            "body": mail.get_content().replace("\r\n", "\n"),
        }
        with open(folder / "mails", "a") as mails:
            mails.write(json.dumps(kept) + "\n")
        return "250 OK"


def check(server: Any, session: Any, envelope: Any, mechanism: str, sent: Any) -> Any:
    (folder / "login-tried").touch()
    right = (sent.login, sent.password) == (b"benchyard", b"mail-password")
    return AuthResult(success=right, handled=False)


async def main() -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    starttls = mode == "starttls"

    def connection() -> Any:
        return SMTP(
            Keeper(),
            hostname="localhost",
            tls_context=tls if starttls else None,
            require_starttls=starttls,
            authenticator=check,
            auth_required=True,
            # It knows only of the TLS that it started itself.
            auth_require_tls=starttls,
        )

    server = await asyncio.get_running_loop().create_server(
        connection, "127.0.0.1", 0, ssl=tls if mode == "implicit" else None
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
