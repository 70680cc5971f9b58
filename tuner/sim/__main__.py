from tuner.sim.main import main

main()
