"""`nasde check`: the ways in which a benchmark gives a wrong number, looked for before anything is paid."""
