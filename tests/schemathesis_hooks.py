"""For scripts/api-fuzz: an archive is sent as the bytes that it is."""

import schemathesis

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")
