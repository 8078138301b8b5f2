//! Both links in the real kernel. Each test makes its own network namespaces, which need root.

mod agent;
mod agent_guards;
mod attachment;
mod bulk;
mod choice;
mod egress;
mod frames;
mod inspection;
mod lab;
mod old_kernel;
mod ports;
mod processes;
mod routing;
mod sharing;
mod steering;
mod traffic;
