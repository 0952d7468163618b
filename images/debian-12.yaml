# yaml-language-server: $schema=../schemas/image.json
description: Debian 12 with systemd, for VMs and containers
bootstrap: { debian: bookworm, packages: [curl] }
