from traceml.cli import main

main()
