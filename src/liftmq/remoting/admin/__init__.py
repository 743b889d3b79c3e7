"""The requests of operators: mqadmin, the admin client and the console.

Each file has one table from request code to handler. Read `broker` first. `insight` has liftmq's own
requests.
"""
