from advtools.stages.cli import main

main()
