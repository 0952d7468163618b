# yaml-language-server: $schema=../schemas/role.json
description: Python 3 with pytest
image: debian-12
include: [base]
recipes: [python]
