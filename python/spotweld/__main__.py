from spotweld._cli import main

main()
