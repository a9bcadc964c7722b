from ovdeploy_cli.main import main

main()
