cmake_minimum_required(VERSION 3.16)
project(run_package CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(OpenVINO REQUIRED COMPONENTS Runtime)
add_executable(run_package run_package.cpp)
target_link_libraries(run_package PRIVATE openvino::runtime)
