"""Serves Duffy at its best: `duffy_peer.py FOLDER NODES`, with its databases' sockets there."""

import sys
from typing import Optional

import bcrypt
import uvicorn
from duffy import database
from duffy.app.main import app
from duffy.configuration import config
from duffy.database.model import Node, Tenant
from duffy.nodes import context

KEY = b"00000000-0000-0000-0000-000000000000"


async def no_ssh(node: str, cmd: str, stdin_text: Optional[str] = None) -> str:
    return node


def main(folder: str, nodes: int) -> None:
    url = f"://benchyard@/postgres?host={folder}"
    redis = f"redis+socket://{folder}/redis"
    sqlalchemy = {
        "sync_url": f"postgresql+psycopg2{url}",
        "async_url": f"postgresql+asyncpg{url}",
        "pool_size": 20,
    }
    config.update({
        "database": {"sqlalchemy": sqlalchemy},
        "tasks": {"celery": {"broker_url": redis, "result_backend": redis}},
        "defaults": {"session-lifetime": "6h", "session-lifetime-max": "12h", "node-quota": 10},
        "nodepools": {"abstract": {}, "concrete": {}},
    })
    context.run_remote_cmd = no_ssh
    engine = database.get_sync_engine()
    database.metadata.create_all(engine)
    database.init_sync_model(engine)
    with database.sync_session_maker() as session, session.begin():
        key = bcrypt.hashpw(KEY, bcrypt.gensalt(4)).decode()
        session.add(Tenant(name="admin", is_admin=True, ssh_key="none", _api_key=key))
        for number in range(nodes):
            address = f"192.0.{number // 250}.{number % 250}"
            session.add(Node(hostname=f"n{number}", ipaddr=address, state="ready", pool="plain"))
    uvicorn.run(app, host="127.0.0.1", port=7080, log_level="critical")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
