# For the rows with access control on, whose broker listens only on loopback. admin.py has the same keys.
accounts:
  - accessKey: bench-producer
    secretKey: "not a secret: the benchmark's producer"
    defaultTopicPerm: PUB
  - accessKey: bench-admin
    secretKey: "not a secret: the benchmark's admin"
    admin: true
