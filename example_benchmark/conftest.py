# The application is what the agents work on. Its tests run in the sandbox.
collect_ignore = ["app"]
