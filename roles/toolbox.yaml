# yaml-language-server: $schema=../schemas/role.json
description: Python with a time machine, injected faults and SciPy
image: debian-12
include: [python]
recipes: [time-machine, inject-fault, scipy, examples]
