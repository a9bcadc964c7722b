"""Packages a bundle for programs other than ovdeploy: plain OpenVINO, OpenVINO Model Server and Triton."""
