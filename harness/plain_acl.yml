globalWhiteRemoteAddresses:
  - 10.0.1.*

accounts:
  - accessKey: shop
    secretKey: 00123456
    whiteRemoteAddress:
    admin: false
    defaultTopicPerm: DENY
    defaultGroupPerm: DENY
    topicPerms:
      - orders=PUB
      - payments=SUB
      - stock=PUB|SUB
    groupPerms:
      # Covers the group's retry and dead-letter topics too.
      - billing=SUB

  - accessKey: reports
    secretKey: 1e5_hush
    whiteRemoteAddress: 10.0.2.1-9
    defaultTopicPerm: SUB
    defaultGroupPerm: SUB
    topicPerms:
      - payments=DENY
      - "%DLQ%audit=DENY"
    groupPerms:
      - billing=DENY

  - accessKey: operator
    secretKey: "#operator: hush"
    admin: true
