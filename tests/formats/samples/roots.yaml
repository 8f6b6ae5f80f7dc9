head.weight: 0
up.weight: 1
