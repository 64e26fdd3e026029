from lt_tuner.commands import main

if __name__ == "__main__":
    main()
